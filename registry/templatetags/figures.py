from django import template

from batchline.core import figures

register = template.Library()

for function in (figures.amount, figures.duration, figures.percent):
    register.filter(function)
