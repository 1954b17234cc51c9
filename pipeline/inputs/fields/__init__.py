"""Fields as input: NetCDF, Zarr, GeoTIFF and other array formats, which are read in place."""
