"""Reading records from files, URLs, the hub and Datasets."""
