"""The registry's pages in the Django admin. Importing a module registers its pages."""

from django.contrib import admin

from registry.admin import aliases, keys, models, versions

__all__ = ["aliases", "keys", "models", "versions"]

admin.site.site_header = admin.site.site_title = "batchline"
admin.site.index_title = "Home"
admin.site.site_url = None
