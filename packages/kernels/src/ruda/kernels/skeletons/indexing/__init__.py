"""The skeletons that move elements by index: gathering, scattering, finding what is set, and searching."""
