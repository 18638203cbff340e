"""The experiments of Enwar 3.0, from section X and appendices G and H of its paper."""
