"""What every layer may use: errors, messages, progress reports, and the private parts of torch."""
