# Whatever `datasets` loads. Set data.path to a hub name or a data set's folder.
source: hub
