"""`kerasx.Model`, and the phases from which trainers are made."""
