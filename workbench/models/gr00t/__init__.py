"""The action head of GR00T N1.5, N1.6 and N1.7: a diffusion transformer that denoises an action chunk in 4 steps."""
