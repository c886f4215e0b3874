"""The probe of DeepSpeed: the real engine around a real `transformers` model."""
