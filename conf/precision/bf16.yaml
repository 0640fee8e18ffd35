param_dtype: bf16
fp8: false
