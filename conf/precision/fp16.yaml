# With a loss scaler.
param_dtype: fp16
fp8: false
