"""Graph matching: a backbone, spline refinement, affinities and a solver."""
