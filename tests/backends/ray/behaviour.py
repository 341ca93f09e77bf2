"""A pytest plugin that keeps the tests which use the shared pool, and hold for one on a cluster."""


def pytest_collection_modifyitems(config, items):
    kept = {
        item for item in items if "pool_options" in item.fixturenames and not item.get_closest_marker("local")
    }
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = [item for item in items if item in kept]
