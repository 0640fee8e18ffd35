# An lm-eval task: how likely the model finds GSM8K's own answers, given the questions.
task: gsm8k_answers
dataset_path: json
dataset_kwargs:
  data_files:
    train: train.jsonl
    test: test.jsonl
fewshot_split: train
test_split: test
output_type: loglikelihood
doc_to_text: "{{question}}"
doc_to_target: "{{answer}}"
target_delimiter: ""
process_results: !function bits.of_answer
metric_list:
  - metric: bits_per_byte
    aggregation: mean  # over the problems, which gives it a standard error
    higher_is_better: false
