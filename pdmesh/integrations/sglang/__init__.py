"""SGLang's transfer back end: see docs/embed/sglang.md. Only `plugin` and `backend` import SGLang."""
