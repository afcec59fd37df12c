"""`kerasx.tune`: successive halving of trials that each follow their full-length schedule."""
