"""The columns of the tables that describe each child's conditional normal distribution.

Let μ be the child's location parent, and e its scale feature. Its precision is CONSTANT_PRECISION
+ SCALED_PRECISION e². Its mean is (LINEAR + μ LINEAR_BY_LOCATION) · (1, e, e²) / precision +
QUADRATIC μ². Here 1 / e² is SATURATION + exp(−OFFSET − EXPONENTS · scale parents). If HAS_FACTOR
is set, e is then multiplied by the last scale parent.
"""

SCALE_PARENT_COUNT = 3
#: Columns of `members`, which holds coordinate indices. An unused parent has zero coefficients.
CHILD, LOCATION_PARENT, FIRST_SCALE_PARENT = range(3)
FACTOR_PARENT = FIRST_SCALE_PARENT + SCALE_PARENT_COUNT - 1

#: Columns of `coefficients`. LINEAR, LINEAR_BY_LOCATION and EXPONENTS each start three columns.
CONSTANT_PRECISION, SCALED_PRECISION, OFFSET, SATURATION, QUADRATIC, HAS_FACTOR = range(6)
LINEAR, LINEAR_BY_LOCATION, EXPONENTS = 6, 9, 12
COEFFICIENT_COUNT = EXPONENTS + SCALE_PARENT_COUNT
