param_dtype: fp32
fp8: false
