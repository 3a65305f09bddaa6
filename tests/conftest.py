from hypothesis import settings

pytest_plugins = ["support.no_skips"]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
