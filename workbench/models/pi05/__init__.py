"""Pi0.5: SigLIP, a Gemma prefix and a flow-matching action expert, with its weights and inputs."""
