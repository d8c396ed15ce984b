"""A workload is what is tuned. Every front end makes one, and every kernel language is a subclass."""
