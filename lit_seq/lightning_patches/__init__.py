"""All use of the private state of Lightning, torchmetrics and DDP.

Each module states why no public hook is sufficient, and a test fails without it. Because of these patches,
``pyproject.toml`` allows only the tested minor version of Lightning. The attributes of DDP are checked at
the start of ``fit`` instead.
"""
