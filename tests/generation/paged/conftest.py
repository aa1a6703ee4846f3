from paging import steps  # noqa: F401 (a fixture)
