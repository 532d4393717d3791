"""The conditional location-scale transform, which removes funnels and curved ridges."""
