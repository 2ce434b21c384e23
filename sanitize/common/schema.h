// Our protos by reflection, for messages of any type.
#pragma once

#include <memory>
#include <string>

#include "absl/strings/string_view.h"
#include "google/protobuf/descriptor.h"
#include "google/protobuf/message.h"

namespace carls::sanitize {

namespace protobuf = google::protobuf;

inline constexpr char kConfigType[] = "carls.DynamicEmbeddingConfig";

const protobuf::ServiceDescriptor& Service();
std::unique_ptr<protobuf::Message> NewMessage(absl::string_view type);
// Serializes a message that is given in text format.
std::string FromText(absl::string_view type, const std::string& text);

}  // namespace carls::sanitize
