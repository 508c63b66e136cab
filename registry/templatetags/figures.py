"""Registers the number formats `amount`, `duration` and `percent` as template filters."""

from django import template

from batchline.core import formatting

register = template.Library()

for function in (formatting.amount, formatting.duration, formatting.percent):
    register.filter(function)
