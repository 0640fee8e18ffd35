# Matrix products in fp8, the rest in bf16.
param_dtype: bf16
fp8: true
