#include <rankwise/mesh.h>

#include "bind.h"

namespace rankwise::python {
namespace {

using Sizes = std::vector<std::pair<std::string, int>>;
using MeshHolder = std::unique_ptr<Mesh, DeleteWithoutGil>;

MeshShape shape_of(const Sizes& sizes, int ranks) {
  std::vector<MeshShape::Dimension> dimensions;
  dimensions.reserve(sizes.size());
  for (const auto& [name, size] : sizes) dimensions.push_back({name, size});
  return {dimensions, ranks};
}

Sizes sizes_of(const MeshShape& shape) {
  Sizes sizes;
  for (const auto& [name, size] : shape.dimensions()) sizes.emplace_back(name, size);
  return sizes;
}

}  // namespace

void bind_meshes(py::module_& module) {
  py::class_<MeshShape>(module, "MeshShape")
      .def(py::init<std::string_view, int>())
      .def(py::init(&shape_of))
      .def("sizes", sizes_of)
      .def("index", &MeshShape::index)
      .def("coords_of", &MeshShape::coords_of)
      .def("rank_at", &MeshShape::rank_at)
      .def("describe", &MeshShape::describe);

  py::class_<Mesh, MeshHolder>(module, "Mesh")
      .def("shape", &Mesh::shape)
      .def("coords", &Mesh::coords)
      .def("group", &Mesh::group)
      .def("neighbours",
           [](const Mesh& mesh, std::string_view name, bool wrap) {
             const auto [previous, next] = mesh.neighbours(name, wrap);
             return std::pair(previous, next);
           })
      .def("close", &Mesh::close, Unlocked());

  module.def(
      "mesh",
      [](const std::optional<MeshShape>& shape, const Group& group) {
        return MeshHolder(shape ? new Mesh(*shape, group) : new Mesh(group));
      },
      Unlocked());
}

}  // namespace rankwise::python
