// Trains a small network to tell three interleaved spirals apart, with each batch shared out among
// the ranks:
//
//   rankwise run -n 4 build/release/examples/rankwise-trainer [--save FILE]
//
// The batches do not depend on the number of ranks, so neither do the weights, beyond rounding.

#include <rankwise/rankwise.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdio>
#include <exception>
#include <fstream>
#include <numbers>
#include <random>
#include <stdexcept>
#include <string>
#include <vector>

namespace {

constexpr int kInputs = 3;  // Two coordinates, and a constant 1 that stands in for a bias.
constexpr int kHidden = 32;
constexpr int kClasses = 3;
constexpr int kTrainPoints = 3200;
constexpr int kTestPoints = 800;
constexpr int kBatch = 64;
constexpr int kEpochs = 20;
constexpr double kLearningRate = 0.05;
constexpr double kMomentum = 0.9;

struct Point {
  std::array<double, kInputs> input;
  int label;
};

std::vector<Point> make_spirals(int count, std::mt19937& random) {
  std::uniform_real_distribution<double> radii(0.2, 2.0);
  std::normal_distribution<double> noise(0.0, 0.25);
  std::vector<Point> points;
  for (int i = 0; i < count; ++i) {
    const int label = i % kClasses;
    const double radius = radii(random);
    const double angle = 2 * std::numbers::pi * label / kClasses + 2 * radius + noise(random);
    points.push_back({{radius * std::cos(angle), radius * std::sin(angle), 1.0}, label});
  }
  return points;
}

// Both layers lie in one array, so one call can move them.
using Weights = std::array<double, (kInputs + kClasses) * kHidden>;
constexpr int into_hidden(int unit, int input) { return unit * kInputs + input; }
constexpr int into_class(int label, int unit) { return (kInputs + label) * kHidden + unit; }

struct Activations {
  std::array<double, kHidden> hidden{};
  std::array<double, kClasses> probabilities{};
};

Activations forward(const Weights& weights, const Point& point) {
  Activations result;
  for (int unit = 0; unit < kHidden; ++unit) {
    double sum = 0;
    for (int i = 0; i < kInputs; ++i) sum += weights[into_hidden(unit, i)] * point.input[i];
    result.hidden[unit] = std::tanh(sum);
  }
  double total = 0;
  for (int label = 0; label < kClasses; ++label) {
    double score = 0;
    for (int unit = 0; unit < kHidden; ++unit) {
      score += weights[into_class(label, unit)] * result.hidden[unit];
    }
    total += result.probabilities[label] = std::exp(score);
  }
  for (double& probability : result.probabilities) probability /= total;
  return result;
}

// Adds one point's gradient, and returns its loss.
double backward(const Weights& weights, const Point& point, Weights& gradient) {
  const auto [hidden, probabilities] = forward(weights, point);
  for (int unit = 0; unit < kHidden; ++unit) {
    double slope = 0;
    for (int label = 0; label < kClasses; ++label) {
      const double error = probabilities[label] - (label == point.label);
      gradient[into_class(label, unit)] += error * hidden[unit];
      slope += error * weights[into_class(label, unit)];
    }
    slope *= 1 - hidden[unit] * hidden[unit];
    for (int i = 0; i < kInputs; ++i) gradient[into_hidden(unit, i)] += slope * point.input[i];
  }
  return -std::log(probabilities[point.label]);
}

bool is_correct(const Weights& weights, const Point& point) {
  const auto probabilities = forward(weights, point).probabilities;
  return probabilities[point.label] == std::ranges::max(probabilities);
}

struct Metrics {
  double loss = 0;
  double correct = 0;
};

Weights train(const rankwise::Group& group) {
  const int rank = group.rank();
  const int size = group.size();
  std::mt19937 random(0);  // The same on every rank.
  std::vector<Point> points = make_spirals(kTrainPoints, random);
  const std::vector<Point> test = make_spirals(kTestPoints, random);

  Weights weights{};
  if (rank == 0) {
    std::mt19937 seeds(1);
    std::normal_distribution<double> initial(0.0, 0.7);
    for (double& weight : weights) weight = initial(seeds);
    std::printf("Training on %d points over %d rank%s\n", kTrainPoints, size, size > 1 ? "s" : "");
  }
  group.broadcast(weights, 0);

  Weights velocity{};
  double accuracy = 0;
  for (int epoch = 1; epoch <= kEpochs; ++epoch) {
    Metrics mine;
    std::ranges::shuffle(points, random);
    for (int first = 0; first + kBatch <= kTrainPoints; first += kBatch) {
      Weights gradient{};
      for (int i = first + rank; i < first + kBatch; i += size) {
        mine.loss += backward(weights, points[i], gradient);
      }
      // Dividing by the mean share, not by this rank's own, keeps uneven shares exact.
      for (double& value : gradient) value /= static_cast<double>(kBatch) / size;
      group.all_reduce(gradient, rankwise::ReduceOp::Avg);
      for (std::size_t i = 0; i < weights.size(); ++i) {
        velocity[i] = kMomentum * velocity[i] + gradient[i];
        weights[i] -= kLearningRate * velocity[i];
      }
    }

    for (int i = rank; i < kTestPoints; i += size) mine.correct += is_correct(weights, test[i]);
    std::vector<Metrics> everyone(size);
    group.gather({&mine, 1}, everyone, 0);
    if (rank != 0) continue;
    double loss = 0;
    accuracy = 0;
    for (const Metrics& metrics : everyone) {
      loss += metrics.loss / kTrainPoints;
      accuracy += 100 * metrics.correct / kTestPoints;
    }
    std::printf("epoch %2d  loss %.4f  accuracy %.1f%%\n", epoch, loss, accuracy);
  }
  if (rank == 0) std::printf("Test accuracy: %.1f%% of %d unseen points\n", accuracy, kTestPoints);
  return weights;
}

void save(const Weights& weights, const std::string& path) {
  std::ofstream file(path);
  file.precision(17);
  for (const double weight : weights) file << weight << '\n';
  if (!file.flush()) throw std::runtime_error("cannot write " + path);
}

}  // namespace

int main(int argc, char** argv) {
  const std::vector<std::string> arguments(argv + 1, argv + argc);
  if (!arguments.empty() && (arguments.size() != 2 || arguments[0] != "--save")) {
    std::fprintf(stderr, "usage: rankwise-trainer [--save FILE]\n");
    return 2;
  }
  try {
    const rankwise::Group group = rankwise::init_process_group();
    const Weights weights = train(group);
    if (group.rank() == 0 && !arguments.empty()) save(weights, arguments[1]);
    rankwise::destroy_process_group();
  } catch (const std::exception& error) {
    std::fprintf(stderr, "rankwise-trainer: %s\n", error.what());
    return 1;
  }
}
