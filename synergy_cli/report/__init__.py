"""Plots and the HTML page. A plot is a Vega-Lite specification with inline data."""
