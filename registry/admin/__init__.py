"""Adds the registry's pages to the Django admin. Importing a module registers its pages."""

from importlib import import_module
from pkgutil import iter_modules

from django.contrib import admin

for module in iter_modules(__path__):
    import_module(f"{__name__}.{module.name}")

admin.site.site_header = admin.site.site_title = "batchline"
admin.site.index_title = "Home"
admin.site.site_url = None
