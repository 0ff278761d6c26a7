"""Models, backends and shortcuts that the tests share."""
