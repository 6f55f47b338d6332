"""The hybrid digital-analog frame: planning, header packet, analog allocation and base layer."""
