"""The parts of a multimodal checkpoint that read images and sound. Only its text model is loaded."""

MEDIA_TENSORS = (
    r"\b(visual|vision_tower|vision_embedder|audio_tower|embed_vision|embed_audio|multi_modal_projector)\."
)
