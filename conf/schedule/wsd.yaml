name: wsd
