"""GGUF files as the gguf package writes and reads them."""

from gguf import GGUFReader


def write(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def read_tensors(*paths):
    return {tensor.name: tensor for path in paths for tensor in GGUFReader(path).tensors}
