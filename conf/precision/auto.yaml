# bf16 on a GPU that has it, else fp32.
param_dtype: auto
fp8: false
