"""The things that can be tuned. Every front end makes one of these, and every kernel language is a subclass."""
