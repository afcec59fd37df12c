"""What the callbacks stand on: monitors, rules, steering and the run that they share."""
