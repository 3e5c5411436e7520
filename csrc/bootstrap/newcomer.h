#pragma once

#include "bootstrap/rendezvous.h"

namespace rankwise::bootstrap {

/// Finds a job that is running, and waits until its ranks admit this process. It follows the
/// coordinator if that moves meanwhile. Throws RendezvousError at the deadline.
JobConnection join_running_job(const Settings& settings, const Deadline& deadline,
                               coordinator::Admittance& admittance);

}  // namespace rankwise::bootstrap
