"""Transform plugins: changes of coordinates. See `core.transform` for the interface."""

from pymc_vb.core.transform import Transform
from pymc_vb.transforms import boundary, softplus
from pymc_vb.transforms.latent_field import transform as latent_field
from pymc_vb.transforms.location_scale import transform as location_scale

#: Every transform type, in the order of application from the sampler's position to the model's.
TRANSFORMS: list[type[Transform]] = [
    boundary.BoundaryTransform,
    softplus.SoftplusTransform,
    location_scale.LocationScaleTransform,
    latent_field.LatentFieldTransform,
]
