"""k2grad's losses in the models of other toolkits, which it never imports."""
