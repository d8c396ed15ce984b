"""What clients, coordinators and workers must agree on."""
