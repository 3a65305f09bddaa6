import gc

from hypothesis import settings

pytest_plugins = ["support.no_skips"]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

gc.set_threshold(50_000, 20)  # As the `handrail` command does.
