"""From a module to its library: compiling, bundles and the cache."""
