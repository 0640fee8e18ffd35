# Train a student on a teacher's next-token distributions, over chats or plain text.
# With its default models, it fits one GPU of 24 GB.
#   python -m launcher recipe=distill data.path=chats.jsonl model.path=STUDENT teacher.path=TEACHER
# To have the student sample the answers, add objective.on_policy=true objective.divergence=reverse_kl.
defaults:
  - sft
  - override /objective: distill
  - _self_

teacher:
  path: HuggingFaceTB/SmolLM2-360M-Instruct
