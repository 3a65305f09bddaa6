"""Approved writes under faults, judged from the records of the service that receives them."""
