# An lm-eval task: the share of GSM8K's problems whose greedy answer has the right number.
# The files are looked for in the folder that the command is run from.
task: gsm8k_solved
dataset_path: json
dataset_kwargs:
  data_files:
    train: train.jsonl
    test: test.jsonl
fewshot_split: train
test_split: test
output_type: generate_until
doc_to_text: "{{question}}"
doc_to_target: "{{answer}}"
generation_kwargs:
  until: []
  do_sample: false
  max_gen_toks: 256
filter_list:
  - name: marked  # the number after ####, as the training rows have it
    filter:
      - {function: regex, regex_pattern: '#### \$?(-?\d[\d,]*(?:\.\d+)?)'}
      - {function: take_first}
  - name: last  # the last number, wherever it stands
    filter:
      - {function: regex, regex_pattern: '(-?\d[\d,]*(?:\.\d+)?)', group_select: -1}
      - {function: take_first}
metric_list:
  - metric: exact_match
    aggregation: mean
    higher_is_better: true
    regexes_to_ignore: ['(?s).*#### ', ',', '\.0+$']
