"""Visualization and analysis of trained models."""
