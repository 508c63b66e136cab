from django import template

from batchline.core import formatting

register = template.Library()

for function in (formatting.amount, formatting.duration, formatting.percent):
    register.filter(function)
