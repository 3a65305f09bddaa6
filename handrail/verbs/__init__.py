"""The methods of `Client`, grouped as the CLI's help groups its commands.

Verbs that only read the store import neither Temporal's SDK nor the app, which keeps them quick.
"""
