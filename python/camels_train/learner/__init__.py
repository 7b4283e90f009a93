"""The model of `camels fit`: a closed-form head, on an encoder that is frozen or anchored."""
