# Boosted trees that predict the bicycles rented in an hour. The tree engine reads exact values from them.
model: ../sample_models/bike/model.onnx
inputs: ../sample_models/bike/inputs.csv
# Every hour is compared with noon on a mild, clear Saturday in May.
baseline: {month: 5, hour: 12, weekday: 6, workingday: 0, weather: 0, temperature: 18, humidity: 55, wind: 12}
groups:
  day: [weekday, workingday]  # they can't change apart, so they are one feature
method: shapley-taylor
order: 2
