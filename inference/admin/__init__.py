"""Adds the admin pages for jobs, failures and Try it. Importing a module registers its pages."""

from importlib import import_module
from pkgutil import iter_modules

for module in iter_modules(__path__):
    import_module(f"{__name__}.{module.name}")
