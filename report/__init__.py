"""Figures and tables, made from analysis results."""
